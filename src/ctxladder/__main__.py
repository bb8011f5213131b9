from ctxladder.cli import main

main()
