"""A latent attention (MLA) block."""
