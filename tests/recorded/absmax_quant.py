from lab.formats import quantise_max_abs


def check(recording):
    for bits in recording.config["bits"]:
        codes, step = quantise_max_abs(recording["x"], bits)
        recording.expect(f"bits{bits}_q", codes, limit=0)
        recording.expect("max_abs", step * (2 ** (bits - 1) - 1))
