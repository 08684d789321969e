"""Python runs this first in the programs that tests start. Frequent collections slow imports."""

import gc

gc.set_threshold(50_000)
