"""From the shared IR to PTX, and to native code for the CPU device."""
