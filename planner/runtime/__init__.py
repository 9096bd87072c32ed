"""Only `emitted` is here, under the name by which emitted folders import it."""
