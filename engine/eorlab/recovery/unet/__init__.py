"""The U-Net that predicts the signal and the ionised probability, and its training."""
