"""The verdict and the party, each a pure function of measurements, and the sentences that tell them."""
