"""Instruction selection and code for NVIDIA's GPUs. Nothing here recognises a GEMM or attention.

| File                | Job                                                                |
|---------------------|--------------------------------------------------------------------|
| `selection.py`      | Chooses each product's instruction                                 |
| `mma_sync.py`       | The layouts and the code of `mma.sync` and `ldmatrix`              |
| `wgmma.py`          | The layouts and the descriptors of `wgmma`                         |
| `wgmma_codegen.py`  | Its code, and that of the turns between warpgroups                 |
| `cp_async.py`       | Chooses loads and stages for `cp.async`, and emits it              |
| `register_copies.py`| Emits such copies for a GPU without `cp.async`                     |
| `interleaving.py`   | Puts those copies between the steps of a product                   |
| `tma.py`            | Chooses the loads and the stores that TMA makes                    |
| `tma_codegen.py`    | Their code, and that of the barriers between producer and consumer |
| `occupancy.py`      | Chooses warpgroups, blocks on one SM, registers and stages         |
| `rules.py`          | The table from operations to the functions that emit them          |
"""
