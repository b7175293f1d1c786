from cellfuse.cli import main

main()
