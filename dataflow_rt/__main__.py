import sys

from dataflow_rt.cli import main

sys.exit(main())
