"""rustc is the front end: this package finds it, builds our crates with it, and gets IR from it."""
