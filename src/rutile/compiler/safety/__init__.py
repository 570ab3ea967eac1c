"""Proves SIMT kernels free of data races and of barrier divergence. `prove.py` is the way in.

The method follows GPUVerify (Betts, Chong, Donaldson, Qadeer and Thomson, 2012): a race needs only two threads, so the
proof considers two arbitrary ones and asks an SMT solver whether they can conflict. `two_thread_proof.py` drives that.

| Folder       | Job                                                                                       |
|--------------|-------------------------------------------------------------------------------------------|
| `syntactic/` | What is read straight from the IR: the arrays to prove, and the rule that needs no solver |
| `algebra/`   | The terms that a proof is written in: polynomials, machine integers and the launch        |
| `symbolic/`  | Symbolic execution of one thread, which turns LLVM IR into terms                          |
| `smt/`       | Queries about two threads, their lemmas, and the solver that answers them                 |
| `checks/`    | The properties that are proven, one to a file                                             |
| `reports/`   | Counterexamples, and the diagnostics that show them                                       |

Each folder imports only from those above it in this table.
"""
