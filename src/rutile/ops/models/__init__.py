"""The operations of language models other than attention. Each module has its kernels in a file of the same name."""
