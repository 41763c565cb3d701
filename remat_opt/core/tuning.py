"""The planner's tuning constants.

They decide how soon a plan or a proof is found, and never whether it is right. They were set on the graphs in
`benchmarks/`, so rerun those after a change. Work is the repeatable measure of effort that `work_limit` caps;
a unit takes about a second.
"""

# Sharing a solve's time
HEAD_START_SECONDS = 0.3  # before the search starts; most solves end within it, and never load it
FIRST_HEAD_START_SECONDS = 0.8  # the same, where Numba has yet to be loaded
HEAD_START_WORK = 0.3  # the same, under a limit on work
GIVEN_ORDER_LEAD = 3.0  # work, before the model in any order takes turns with it
REFUTING_DELAY = 0.5  # work, before the later steps of the local proofs
ROUNDS_BEFORE_EXHAUSTIVE = 12  # on a graph that is small enough to search through
LONG_ROUND_SECONDS = 6.0  # a round this long gives the search as much time again...
FRUITLESS_GAIN = 0.02  # ...if it closed less than this share of the gap
POLISHING_SHARE = 0.25  # of the solver's time, once the model is hard
BORROWING_SHARE = 0.5  # of a full model's limit, for the adaptive form that it starts from
MOST_BORROWING_SECONDS = 30.0

# What counts as one unit of work
MOVES_PER_WORK = 1_000_000  # of the search
NODES_PER_WORK = 30  # of a solver's tree
ROWS_PER_WORK = 10_000  # of a model that is built and solved
LP_ROWS_PER_WORK = 12_000  # an LP costs the square of its rows over this
WORK_PER_ROUND = 0.01
POLISHING_ROWS_PER_WORK = 3000
WORK_PER_REFUTING_STEP = 0.01
RUNS_PER_MOVE = 25  # that an exchange looks at in the time of one move

# Rounds of a relaxation
FIRST_SLICE = 1.0  # the time for one round, in seconds or in work
SLICE_IN_LPS = 12  # a MILP gets as long as this many of its LPs take
FRUITFUL_GAIN = 0.25  # the share of the gap that a round must close, if it runs out of its slice
HARD_AFTER = 2  # rounds that did not
HURRIED_GAP = 0.002  # the most that a round may leave open after one ran out
NEW_POINTS = 4  # in a round, or a quarter of those there are
FOLLOWED_DEPTH = 3  # ancestors added behind a rerun at the model's edge
MOST_FOLDED_POINTS = 32  # beyond, repeated blocks are written out
FOLDS_ABOVE = 1000  # operations; a smaller model is quick as it is
LEAST_FOLDED_COPIES = 8  # of a block
NEW_STALL_POINTS = 2  # in a round, where a plan stalls more than the model sees
MOST_STALL_POINTS = 24
MOST_CHANNEL_WINDOWS = 6000  # in one model
FEWEST_CHANNEL_WINDOWS = 24  # on each side of a moment
FINE_GRAINED_FROM = 32  # stored tensors; with this many, LPs come first
LEAST_FINE_GRAINED_GAIN = 0.05  # of the gap, in one such LP

# Tightening the LP of a hard model
LEAST_LP_ROUNDS = 5
MOST_LP_ROUNDS = 30
LEAST_LP_GAIN = 0.05  # of the gap, in two rounds
MOST_ROWS_TO_BRANCH = 25_000
MOST_TIGHTENED_OPERATIONS = 10_000  # beyond, finding the rows takes longer than the rounds they save
NEW_LP_POINTS = 6  # in a round
NEW_SPANS = 16  # in a round
SPAN_DEPTH = 3  # ancestors that a span follows beyond those in demand
MOST_SPAN_ENDS = 48  # that are looked at
MOST_MOMENTS = 1024  # at which RAM is worked out
MOST_ROUNDING_UNITS = 100  # in the room at a point
ROUNDING_UNITS_TRIED = 20  # the largest sizes

# Annealing. Temperatures are in units of a typical rerun's cost
REHEATS = (0.05, 0.1, 0.2)  # where a cycle starts
COLD = 0.02  # where it ends
FIRST_CYCLE = 500  # moves for each operation
LONGEST_CYCLE = 2500
SQUEEZING_SHARE = 0.7  # of a cycle from the given order, in which the penalty on overflow rises
NESTED_SHARE = 0.1  # a plan nests if this share of the operations that it reruns are rerun again
PATIENCE = 20_000  # moves without a gain, for each pair of operations
PENALTY_RAISE = 1.01  # a penalty's step where its part of the schedule overflows
PENALTY_RELAX = 0.985  # where all fits
PENALTY_FADE = 0.9998  # where another part overflows
GROUPING = 0.8  # how often a nested plan's runs are laid out in groups
PAGING_REHEATS = (0.02, 0.05, 0.15)
PAGING_COLD = 0.002
FIRST_PAGING_CYCLE = 10  # exchanges for each operation
LONGEST_PAGING_CYCLE = 100
PAGING_PATIENCE = 2_000  # exchanges without a gain, for each operation
LATENESS = 20.0  # what a share of the time over the deadline costs, in that share of the cost
FLIP_CHANCE = 0.25  # of each kind of exchange
EVICT_FIRST_CHANCE = 0.15
TWO_CHANCE = 0.25
EXCHANGE_REPAIRS = 6  # evictions to make one exchange fit
LONGEST_EXCHANGE_BURST = 12  # reruns

# Greedy eviction. It makes a pass with each value
CAP_PRICES = (0.03, 0.3, 3.0)  # what a whole cap may be worth, in base costs
TRANSFER_PRICES = (0.1, 1.0, 0.3, 0.03, 0.01)  # the share of a transfer on a channel that is paid for
PINNED_SHARES = (1.0, 0.95, 0.8, 0.5, 0.0)  # of the spare RAM, for stored tensors that stay throughout

# Polishing
POLISHING_WINDOWS = ((20, 4), (40, 8))  # operations in a window, and generations of them in a burst
POLISHING_SECONDS = 1.5  # for each model
POLISHING_NODES = 50  # the same, under a limit on work
MOST_POLISHED_OPERATIONS = 3000

# Proofs by search
EXHAUSTIVE_STATES = 150_000
TIMED_STATES = 100_000  # on channels, where each state has many more moves
TIMED_TENSORS = 16  # the largest graph that is searched on channels
DEAD_END_DEPTHS = (2, 4, 6, 8, 10, 13, 17)  # of the ancestors that are followed, in turn
DEAD_END_STATES = 60_000  # in one search
FIRST_REFUTING_STEPS = 5  # taken before the first round
HEAVY_THRESHOLDS = 6  # sizes tried for what counts as a heavy operation
REFUTING_SECONDS = 2.0  # for each of their models
REFUTING_NODES = 200  # the same, under a limit on work
MOST_REFUTED_OPERATIONS = 10_000  # for those models, which hold the whole graph

# The full models and rounding
FIRST_RESTRICTED_WINDOW = 3  # stages by which a rerun may move
RESTRICTED_SQUEEZE = 0.9  # the budget of each round's new plan, as a share of the last one's
MOST_FREE_RERUNS = 0.5  # past this share, the whole model is no harder
LAZY_NEIGHBOURS = 3  # stages that get a lazy row too, since a burst would move there
LP_BUDGET_SHARES = (1.0, 0.97, 0.94, 0.9, 0.8)  # the LP's budget in each pass of `rounding`
ROUNDING_REPAIRS = 30  # overflowing samples repaired in each round, cheapest first
ADAPTIVE_ROUNDING_REPAIRS = 3

# Fronts
FRONT_SOLVE_GAP = 0.1  # of the front's gap; the rest is for the distance between two solves
FIRST_FRONT_SLICE = 1 / 100  # a solve's share of the time in the first pass
LONGEST_FIRST_FRONT_SLICE = 2.0  # seconds
FRONT_SLICE_GROWTH = 3  # from pass to pass
FIRST_FRONT_PIECES = 8  # into which the first pass cuts a range where solves leave a gap
