"""Every number that decides a verdict, a match or a cause, with its reason."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class PatternThresholds:
    """The numbers that decide whether an error has a pattern."""

    nearly_all: float = 0.95  # a pattern must cover this share of the wrong elements
    chance: float = 1e-3  # what scattered errors would form more often than this is no pattern
    explained: float = 0.8  # of the error's energy; a factor that removes less is not the fault
    leftover: float = 1e-3  # of each error, which a constant fitted to a sample may leave
    few: int = 7  # up to this many values fall on one side of a threshold by chance
    biased: float = 0.85  # of the errors point to zero; rounding to nearest gives half
    bias_values: int = 32  # fewer errors reach that share by chance
    bias_moved: float = 0.25  # of the elements must differ, for a bias to be the tensor's
    bias_size: float = 0.25  # of the value; larger errors point to zero whatever made them
    bias_small: float = 0.75  # of the errors must be that small
    interior: float = 0.1  # of a tensor must lie inside its borders, for them to be a place
    stretch: float = 0.5  # of an axis; more is no place
    moved_slack: float = 4.0  # a moved value was rounded at its old place, to another allowance
    moved_gain: float = 1.5  # a move must shrink an error by this much, not hide in that slack
    moved_known: float = 0.25  # of the elements must still lie inside the tensor after a move
    glance: tuple[int, float] = (32, 0.7)  # a wrong move mends less than this share of so many


@dataclass(frozen=True, slots=True)
class Thresholds:
    """The budget's limits were set on the kernel corpus of `benchmarks/verdict.py`."""

    # The noise.
    gain: float = 4.0  # amplifies it, to bring into view the flips that rounding makes only rarely
    coarse_gain: float = 2.0  # for 8 bits or fewer, where more would not act as small errors do
    approximation: float = 5.0  # library functions, against correct rounding in float32
    erf: float = 2.5  # roundoffs of 1 even near zero, as most kernels find 1 - erf(x) first
    unseen_steps: float = 1.5  # roundings at each edge of NumPy or JAX code, for those within
    add_error: float = 0.55  # RMS error of one add, in units of roundoff times the running sum
    rounding_error: float = 0.43  # the same of one rounding, times the value
    fourier_stage: float = 0.8  # the same of each stage of an FFT, times the RMS of its bins
    sum_roundings: int = 32  # what the roundings in a sum of a thousand terms add up to, at random
    few: int = 16  # elements, below which they cannot steady each other's variance

    # The budget.
    worst: float = 9.0  # standard deviations that one element may be off
    worst_wide: float = 12.0  # the same in fp32, where sums dominate and tails are longer
    worst_one_op: float = 16.0  # the same, in typical single roundings of the elements around it
    rms: float = 1.7  # times the noise's RMS that a large tensor may be off
    rms_one_op: float = 3.2  # the same, against one rounding: a sum split in eight gets near to it
    rms_flips: float = 1.3  # times the energy of all the flips within reach, should each happen
    rare: float = 4.3  # standard deviations by which a small tensor's RMS may be unlucky
    small_tensor: float = 1.3  # room on top of that luck, for a variance that is itself a guess
    scale: float = 1.5  # units of roundoff by which a port's own constants may scale a tensor
    scale_wide: float = 3.0  # the same in fp32, where library functions have a bias of that size
    scale_coherent: float = 0.6  # of the error that may point one way, as equal values round alike
    scale_flips: float = 1.5  # times what the flips within reach do to the scale
    rare_scale: float = 5.0  # standard deviations by which noise may happen to scale a tensor
    weight_floor: float = 1e-4  # of the mean variance, so that exact zeros do not outweigh the rest
    outlier_gap: int = 5  # binades between the ordinary values and those that set no scale for them
    outlier_share: float = 0.125  # of the ordinary values' number, unless they are a mask's
    mask_from: float = 2.0**13  # the binade of -1e4, the smallest mask in use

    # Sampling.
    pairs: tuple[int, ...] = (4, 8, 16)  # of noisy runs; more are drawn only before a mismatch
    first_look_elements: int = 256  # one pair can settle tensors this large, by pooling,
    first_look_worst: float = 0.6  # if no element takes more of its limit than this,
    first_look_whole: float = 0.85  # nor the RMS, whose limit one pair understates
    first_look_small: float = 0.35  # both limits for a smaller tensor, whose one sample is luck
    hopeless: float = 0.05  # an RMS error of this share of the signal is no matter of more samples

    # What the reference's own error in the arithmetic excuses.
    widening: float = 1.7  # times that error
    excusable: float = 0.125  # of the signal at most: beyond it, half the digits are lost
    excusable_noise: float = 4.0  # or this many times the noise, where that is more

    # The verdict.
    too_wide: float = 1 / 3  # a pass under which a larger share could hide is inconclusive
    same_quantiser: float = 0.1  # of the noise; this near to the emulation, a result is its own
    systematic: float = 1 / 3  # of an error; a quantiser's own follows no scale or bias that far
    cancelled: float = 0.1  # a gradient with more noise than this is sized by its peers
    true_zero: float = 1e-6  # of its noise; a smaller tensor is judged by its absolute budget
    float64_residue: float = 1e3  # times float64's own noise, above which a tensor is no zero
    repeatable: float = 1e-9  # relative difference between two float64 runs of a sound reference

    # The candidate's own float64 run, in units of roundoff. A right formula stays below 0.001.
    formula_scale: float = 1.25  # one stored constant scales a tensor by 1 at most
    formula_rms: float = 1.5  # approximations are chosen to lie within about one rounding
    formula_worst: float = 6.0  # as `screen_worst`
    same_formula: float = 0.01  # of those limits, below which a difference is not worth a remark

    # Layers.
    screen_rms: float = 1.0  # in units of roundoff: an error this small needs no budget drawn,
    screen_worst: float = 6.0  # since both limits lie within the least that a budget allows
    sum_growth: float = 0.35  # roundoffs of the accumulator, per square root of a sum's length
    stray: float = 2.0  # among millions of elements one may err this far, if the RMS is in budget
    slab: int = 2**22  # elements whose budget is held at once
    scores: int = 2**20  # of attention, past which their noise is derived and not drawn
    kept: int = 2**25  # elements of one run of the reference that are kept to save computing them
    sample: int = 2**17  # elements of a result that show how its layers' errors add up

    # Matching taps by value. Distances are Canberra's: 0.7 for unrelated values, 1 at most.
    tight: float = 8.0  # units of roundoff, within which a tap matches at once
    tight_least: float = 1e-4  # the same for fp32, in which a few layers pass 8 units
    tight_most: float = 0.1  # the same for the coarsest formats
    loose: float = 0.45  # within which it matches if nothing fits better
    correlated: float = 0.5  # which a loose match must also be, as positive values are never far
    same_column: float = 0.9  # correlation at which two columns may be one, in another place
    patience: int = 8  # matmuls, about one block, to wait for a better match
    same_part: float = 0.1  # of what moving a weight does, by which its counterpart may differ
    same_choice: float = 0.5  # share of a router's choices that make two sets of indices one

    # Causes.
    left_over: float = 0.75  # of the budget; a cause may leave no more, or noise would excuse it
    fitted_values: int = 4  # fewer fit some hypothesis by chance, and any with a free parameter,
    exact_fit: float = 1e-3  # so a cause must then leave no more than this share of the error
    as_good: float = 1.5  # times the best hypothesis's misfit, within which another ties with it
    same_rounding: float = 0.5  # share of the squared error that an emulation must reproduce
    same_size: float = 0.25  # ratio of errors, for a format that is seen to hold every value
    significant: float = 5.0  # standard deviations, for a mistake that stays within the budget
    departs: float = 2.0  # roundoffs; a smaller fault cannot be told from rounding op by op
    parameter_cost: float = 1.1  # a free parameter fits this much better by chance

    # Log-probs.
    lean_coherent: float = 0.25  # of each token's noise may point one way, as they share weights
    near_limit: float = 1.5  # budgets; more noisy runs do not move a limit further

    # ONNX.
    felt: float = 2.0**-21  # an attribute's effect that a float32 run would show
    approximate_kernel: float = 3e-7  # the error of OpenVINO's GELU in float32, near zero
    ruinous: float = 0.25  # own error at which clipping is a fault, and not a quantiser's cost
    noticeable: float = 1e-3  # change in the outputs when the runtime's optimiser is off
    as_near: float = 1.25  # times two models' distance on judged inputs, which others may have
    same_meaning: float = 1e-6  # or this much, as an export holds Python's numbers in float32

    patterns: PatternThresholds = PatternThresholds()


THRESHOLDS = Thresholds()
