#!/bin/sh
case "$*" in
  *"-b 3 "*|*"-b 4 "*) printf 'row \377 is off\n'; echo 'Checks........: FAILED'; exit 1;;
  *"-b 5 "*) exit 3;;
esac
echo 'Checks........: SUCCESS'
