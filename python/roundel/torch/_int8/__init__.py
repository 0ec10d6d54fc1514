"""From a float model to int8: prepare, calibrate, train and convert.

`capture` traces the model, `translate` and `tables` find what the library can run, and `partition`
gathers that into `segment`s between the float calls of a `program`. A segment is simulated by
`floats` (calibration and training) and by `exact` (eval mode).
"""
