"""What the stages are told of the calibration data: Hessians, samples of inputs, and a block's error."""
