"""A quantised model as a candidate: its weights are audited, and then its computation is judged.

`examination.StoredModel` is the way in. It puts the stored weights on the reference's tape, with
the rounding (`quantisers`) that each product (`products`) is found to give its activations
(`fitting`). `modules` tells which torch modules are quantised.
"""
