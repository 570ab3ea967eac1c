"""The compiler. It runs in a child process: `client` starts it, and `worker` is its main function."""
