"""What is run: the catalogue, and loaders for users' models and inputs."""
