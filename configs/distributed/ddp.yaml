# Every rank holds the whole model: the least communication, when it fits.
strategy: ddp
