"""The passes that suit any GPU, which the back ends for PTX and SPIR-V share."""
