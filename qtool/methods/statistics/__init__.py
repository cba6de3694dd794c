"""What the stages are told of the calibration data: Hessians, and samples of inputs."""
