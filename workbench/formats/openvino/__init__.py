"""OpenVINO's IR: an `.xml`, and its weights in a `.bin`. Reading it needs no OpenVINO."""
