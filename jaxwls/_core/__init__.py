"""The records that pass between the layers, and the array operations that all of them use."""
