"""What a call should give: the float64 reference and its floor, or another backend's outputs."""
