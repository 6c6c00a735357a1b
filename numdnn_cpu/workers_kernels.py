"""The thread pool's loops.

Each worker has an even share of a job's items, the same share from job to job, so that a layer
finds its input in the cache where the last one left it. A worker claims items from its own share
and then from the others'. The caller therefore never waits for a worker that has not begun.
"""

from numba import njit

from .language import Kernel, Pointer, Tile, local
from .language.threads import (
    address_of,
    atomic_add,
    atomic_load,
    exchange,
    float_mode,
    invoke,
    pause,
    replace,
    set_float_mode,
    words_at,
)
from .program import ENTRY, HEADER, ITEMS, LENGTH, MOST_POINTERS, NULL, POINTERS, ROUNDS, THREADS
from .workers import (
    ADDRESSES,
    ASLEEP,
    BUSY,
    CALLER,
    CHUNK,
    CONSTANTS,
    DISMISSED,
    END,
    FLOAT_MODE,
    IDLE,
    INVITED,
    KERNEL,
    NEXT,
    NUMBER,
    POOL,
    RECORD,
    SCHED_YIELD,
    SEM_POST,
    SEM_WAIT,
    SEMAPHORE,
    STATE,
    TEAM_SIZE,
    THREAD_NUMBER,
    WORKER,
    WORKERS,
    WORKING,
)

_CLAIMS_PER_SHARE = 32  # More would even out the finish, and cost more atomic operations.
_SPINS_PER_YIELD = 512  # Some microseconds, after which other threads get a turn on this core.
_SPINS_BEFORE_SLEEP = 32 * _SPINS_PER_YIELD  # Long enough to span the Python between two calls.


@njit
def record_of(job: Pointer, number: int) -> Pointer:
    return job + RECORD * (number + 1)


@njit
def spin(job: Pointer, spins: int) -> int:
    pause()
    if (spins + 1) % _SPINS_PER_YIELD == 0:
        invoke(job[SCHED_YIELD])
    return spins + 1


@njit
def work(job: Pointer, number: int) -> None:
    workers, chunk = job[WORKERS], job[CHUNK]
    for turn in range(workers):
        share = record_of(job, (number + turn) % workers)
        while atomic_load(share + NEXT) < share[END]:
            begin = atomic_add(share + NEXT, chunk)
            invoke(job[KERNEL], job[ADDRESSES], job[CONSTANTS], begin, min(begin + chunk, share[END]), number)


@njit
def tell(job: Pointer, number: int, state: int) -> None:
    if exchange(record_of(job, number) + STATE, state) == ASLEEP:
        invoke(job[SEM_POST], record_of(job, number) + SEMAPHORE)


@njit
def share_out(job: Pointer, first: int, items: int) -> None:
    """Return when the items from `first` on are done, and no worker is at the job."""
    workers = job[WORKERS]
    for number in range(workers):
        share = record_of(job, number)
        share[NEXT], share[END] = first + items * number // workers, first + items * (number + 1) // workers
    for number in range(1, workers):
        tell(job, number, INVITED)
    work(job, 0)
    for number in range(1, workers):
        state, spins = record_of(job, number) + STATE, 0
        replace(state, INVITED, IDLE)
        while atomic_load(state) == WORKING:
            spins = spin(job, spins)


@njit
def launch(job: Pointer, header: Pointer, addresses: int, constants: int) -> None:
    items, rounds, workers = header[ITEMS], header[ROUNDS], header[THREADS]
    if workers == 1 or not replace(job + BUSY, 0, 1):  # If another thread has the workers, the cores are in use.
        invoke(header[ENTRY], addresses, constants, 0, items * rounds, 0)
        return
    job[KERNEL], job[ADDRESSES], job[CONSTANTS] = header[ENTRY], addresses, constants
    job[WORKERS], job[CHUNK] = workers, max(items // (workers * _CLAIMS_PER_SHARE), 1)
    job[FLOAT_MODE] = float_mode()  # A program may change it, and the bits must not depend on the thread.
    for turn in range(rounds):
        share_out(job, turn * items, items)
    exchange(job + BUSY, 0)


def caller() -> Kernel:
    ROOM = Tile(1, MOST_POINTERS, 1, "int64")

    @njit
    def run(pool: int, program: int, length: int, table: int) -> None:
        buffers, addresses, at = words_at(table) + -NULL, local(ROOM), 0
        while at < length:
            header = words_at(program) + at
            places, count = header + HEADER, header[POINTERS]
            for i in range(count):
                addresses[i] = buffers[places[2 * i]] + places[2 * i + 1]
            launch(words_at(pool), header, address_of(addresses), address_of(places + 2 * count))
            at += header[LENGTH]

    return run


def worker() -> Kernel:
    @njit
    def serve(record: int) -> None:
        own = words_at(record)
        job, spins, own_mode = words_at(own[POOL]), 0, float_mode()
        while atomic_load(own + STATE) != DISMISSED:
            if atomic_load(own + STATE) == INVITED and replace(own + STATE, INVITED, WORKING):
                set_float_mode(job[FLOAT_MODE])
                work(job, own[NUMBER])
                exchange(own + STATE, IDLE)
                spins = 0
            elif spins >= _SPINS_BEFORE_SLEEP and replace(own + STATE, IDLE, ASLEEP):
                while atomic_load(own + STATE) == ASLEEP:  # A signal may end the wait early.
                    invoke(job[SEM_WAIT], own + SEMAPHORE)
                spins = 0
            else:
                spins = spin(job, spins)
        replace(own + STATE, DISMISSED, IDLE)
        set_float_mode(own_mode)

    return serve


def member() -> Kernel:
    """What each thread of an OpenMP team runs. The first is the caller, and the rest work until it is done."""

    @njit
    def join(call: int) -> None:
        words = words_at(call)
        job, program, length, table = words_at(words[0]), words[1], words[2], words + 3
        number = invoke(job[THREAD_NUMBER])
        if number:
            invoke(job[WORKER], record_of(job, number))
        else:
            invoke(job[CALLER], job, program, length, table)
            for other in range(1, invoke(job[TEAM_SIZE])):  # A nested team has fewer than were asked for.
                tell(job, other, DISMISSED)

    return join
