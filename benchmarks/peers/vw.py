"""Runs Vowpal Wabbit's native driver, as `vw` would, without importing its Python layer."""

import sys

import pylibvw

workspace = pylibvw.vw(sys.argv[1:])
workspace.run_parser()
workspace.finish()
