"""The lowering for sm_90: one thread fetches tiles by TMA, and warpgroups multiply them by `wgmma`.

`lower.py` lists the steps.
"""
