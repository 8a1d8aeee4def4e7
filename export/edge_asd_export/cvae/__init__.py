"""A convolutional variational autoencoder with a Gaussian mixture on its latent space (Lugani et al.)."""
