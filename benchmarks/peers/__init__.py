"""Degas beside other engines and servers, on the CPU."""
