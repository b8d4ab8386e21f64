"""Test vectors and tests for android_demo/check."""
