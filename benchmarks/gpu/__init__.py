"""The GPU report: python -m benchmarks.gpu --help"""
