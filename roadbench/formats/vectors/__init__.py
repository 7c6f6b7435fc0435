"""One module per vector format. `roadbench.formats.vector_readers` selects them by suffix."""
