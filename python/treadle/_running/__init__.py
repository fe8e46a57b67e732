"""What a compiled model needs around a call: arrays, devices and callbacks."""
