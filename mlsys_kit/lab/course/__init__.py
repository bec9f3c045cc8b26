"""What spans the five techniques: the papers' figures, GPU recordings, the tour and the capstone."""
