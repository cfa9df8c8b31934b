from functools import partial

from rnncheck.backends.parallel import implement

associative = partial(implement, "scan")
