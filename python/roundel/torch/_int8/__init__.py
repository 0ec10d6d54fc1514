"""From a float model to int8: prepare, calibrate, train and convert.

`tracing` captures the model, `translate` finds the calls that `ops` has an operator for, and
`partition` gathers those into `segment`s between the float calls of a `program`. A segment is
simulated by `floats` (calibration and training) and by `exact` (eval mode).
"""
