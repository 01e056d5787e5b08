"""Token files, and the windows that are cut from them."""
