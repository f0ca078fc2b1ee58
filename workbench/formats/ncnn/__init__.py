"""ncnn's files: a `.param`, and its weights in a `.bin`. Reading them needs no ncnn."""
