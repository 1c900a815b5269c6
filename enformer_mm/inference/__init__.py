"""Use of a trained model: the predictor, its backends, evaluation, video and explanations."""
