import sys

from capnb.cli import main

sys.exit(main())
