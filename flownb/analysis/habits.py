"""What well-known functions and methods do, by name. These tables only guide caution: whether a
value really changed is settled afterwards, by hashing it again."""

import re


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


CHANGES_CONTAINER = _words(
    "add append appendleft clear difference_update discard extend extendleft insert "
    "intersection_update move_to_end pop popitem popleft remove reverse rotate setdefault sort "
    "subtract symmetric_difference_update update __setitem__ __delitem__ __iadd__"
)
CHANGES_FRAME = _words("insert isetitem pop update drop_in_place extend")
CHANGES_ARRAY = _words("byteswap fill itemset partition put resize setflags sort")
CHANGES_FIRST_ARGUMENT = _words(
    "at copyto delattr fill_diagonal heapify heappop heappush heappushpop heapreplace insort "
    "insort_left insort_right next place put put_along_axis putmask setattr setitem shuffle"
)
LEAVES_OBJECT = re.compile(
    r"(predict|score|transform|inverse_transform|decision_function|get_(?!nowait)|to_|is_|as_|has_)"
    r"\w*|copy|count|describe|dot|format|head|index|items|json|keys|max|mean|min|split|sum|summary|"
    r"toarray|tolist|values|raise_for_status|locked|qsize|empty"
)
HARMLESS = _words(
    "debug display error exception info pprint print raise_for_status sleep warn warning"
)
SHOWS_OR_SAVES = re.compile("|".join([*HARMLESS, r"(assert|display|dump|plot|save|write)\w*"]))
OUTSIDE_READ = re.compile(r"(get|head|read|fetch|list|query|select|json|describe)\w*")
OUTSIDE_WRITE = re.compile(
    r"post|put|patch|delete|commit|to_sql|executemany|executescript|publish|sendmail|"
    r"(insert|upload|create|drop|put|delete|write|send)(_\w+)?"
)
SQL_WRITE = re.compile(
    r"\s*(insert|update|delete|create|drop|alter|replace|truncate|merge|copy)\s", re.IGNORECASE
)
DATABASES = _words("MySQLdb apsw duckdb psycopg psycopg2 pymysql pyodbc sqlalchemy sqlite3")
DRAWS = re.compile(
    r"plot(_\w+)?|\w+_plot|hist|boxplot|scatter_matrix|dendrogram|from_estimator|from_predictions"
)
ONLY_SHOWS = re.compile("Progress|Label|HTML|Output")  # widgets
SPAWNS = _words("create_task ensure_future run_in_executor start submit")
PASSES_ARGUMENTS_ON = _words("Thread Timer partial run_in_executor submit to_thread")
UNREADABLE = _words("eval exec get_ipython globals locals")

CHANGES_SETTING = re.compile(
    r"os\.(chdir|putenv|unsetenv|umask)|contextlib\.(chdir|redirect_\w+)|sys\.set\w+|"
    r"(os\.environ|sys\.path|sys\.modules|matplotlib.*\.rcParams)\.(?!get|copy|keys|items|index)\w+|"
    r"warnings\.(\w*filter\w*|resetwarnings|catch_warnings)|\w*decimal\.[gs]etcontext|"
    r"pandas.*\.((re)?set_option|option_context)|numpy.*\.(set_printoptions|seterr)|"
    r"matplotlib.*\.(use|context|rc|rcdefaults|rc_context|switch_backend|xkcd)|"
    r"seaborn.*\.(set|set_theme|set_style|set_context|set_palette)|sklearn.*\.set_config|"
    r"dotenv.*\.load_dotenv|locale\.setlocale|logging\.basicConfig|importlib\.reload|"
    r"(unittest\.)?mock\.patch.*|signal\.signal|.*\.register_\w+"
)
READS_THE_NOTEBOOK = re.compile(r"doctest\.\w+|unittest\.main.*|timeit\.(timeit|repeat)")
READS_THE_DATE = _words("now today utcnow localtime gmtime ctime asctime")
UNPREDICTABLE = re.compile(r"uuid\.uuid[1467]|(os|posix)\.(urandom|getpid)|random\.SystemRandom")
UNSTEADY = re.compile(r"(^|\.)(now|today|utcnow|uuid[1467]|random\.(?!seed)[a-z_]+)$")
SEEDS_ITSELF = _words(
    "default_rng RandomState Random SeedSequence PCG64 MT19937 Philox SFC64 Sobol Halton "
    "LatinHypercube"
)
ELSEWHERE = re.compile(r"joblib.*\.(Parallel|Memory)|concurrent.*\.ProcessPoolExecutor")
RUNS_A_PROGRAM = re.compile(r"subprocess\.\w+|(os|posix)\.(system|popen)")
ON_THE_WEB = re.compile(r"urllib\.request\.\w+|http\.client\.\w+")
MAY_DRAW = re.compile(
    r"sample|rvs|random|rand|resample|shuffle|train_test_split|make_[a-z_]+|fit\w*|cross_val\w*"
)
RANDOM, NUMPY_RANDOM = "<random>", "<numpy.random>"
"""The global generators, named as the variables that they are to a notebook."""
