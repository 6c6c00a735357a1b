"""Running totals and extremes along an axis. They have no public function: the ONNX importer asks for them."""
