"""Private. Statistics: metrics, intervals, calibration and the scores of maps."""
