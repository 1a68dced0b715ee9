import sys

from accelerate import notebook_launcher
from accelerate.test_utils.scripts.check_launched_settings import main


notebook_launcher(main, (["--expect", "fp16"],), num_processes=2, use_port=sys.argv[1])
