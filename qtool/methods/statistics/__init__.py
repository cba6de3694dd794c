"""Calibration statistics for the transforms and roundings: Hessians, and samples of inputs."""
