"""Every constant that decides a verdict.

tests/verdict/test_calibration.py has a test for each, under its name, which fails once the constant
is four times looser. The ulps of functions are not here: they are OpenCL's, and stand with them.
"""

# No element is further off than this many standard deviations. Those of the worst order of summation
# are meant, and rounding errors are bounded, so the tail is far thinner than a normal one.
SIGMAS = 6.0
# The root mean square of error ÷ deviation. A tie in every element gives √3.
RMS = 2.0
# On top of that, over the root of the number of independent errors: few may all be large.
RMS_OF_FEW = 3.0
# Roundings for each operation of the reference, since a kernel may arrange the formula otherwise.
ROUNDINGS = 2.0
# Equal terms round alike, and K of them lose up to K·u·|y| / 2. This deviation admits that.
LIKE_TERMS = 1 / 3
# How often a running total may go through storage, as it does in a product that is split along K.
STORED_TOTALS = 8.0
# The relative error of a fast function. Vulkan allows its sin and cos this much, and x86's estimate
# of a reciprocal square root needs three quarters of it.
FAST = 2.0**-11
# How much a Winograd tile amplifies one rounding. A proven bound would admit any output, so these
# are the largest seen, on a lone corner tap and 160,000 outputs, plus a third.
WINOGRAD_GROWTH = {"F(2,3)": 12.0, "F(4,3)": 280.0, "F(6,3)": 690.0, "Winograd8": 142_000.0}
# The same for Strassen's product, on the longest row and column and the root of their length. MNN's,
# of up to 2,048 terms, reaches 0.32.
STRASSEN_GROWTH = 1.0
# Roundings assumed for each output of a reference that we cannot see into, on top of its sum.
UNSEEN_ROUNDINGS = 4.0
# A quantiser divides, or multiplies by a rounded reciprocal, and may add a half. A value within this
# many epsilons of a tie may go to either neighbour.
TIE_ULPS = 4.0
# Tensor cores cut as they sum float8. Where a sample of the outputs loses less than this share of
# what such a sum can, this is allowed all the same, for another order of the terms.
LEAST_CUT = 1 / 16

# An error of this share of the output is never excused by arithmetic that was not declared. One
# channel may have twice as much, and one element five times.
GROSS = 0.03
# An arithmetic that can be emulated excuses an error only if the two correlate by this much.
RESEMBLANCE = 0.3
# It is named even within the declared limit, if it leaves under this share of the error unexplained.
LIKENESS = 0.3
# A kernel whose error is under this share of an arithmetic's usual one does not use that arithmetic.
TOO_GOOD = 1 / 8
# With fewer independent errors than this, a fit or a correlation may be chance.
FEWEST = 4.0
# With this many, their mean square and their lean can be trusted too.
MANY = 4 * FEWEST
# Data is added until a slip this many times smaller than each mutant would fail.
MARGIN = 4.0
# A sum needs no probe if a dropped term would show in this share of the outputs.
PLAIN_SHARE = 0.9
