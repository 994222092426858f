"""SPC-Net (Huang et al., 2023): style projection in the encoder, semantic clustering as the classifier."""
