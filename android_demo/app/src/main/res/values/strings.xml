<?xml version="1.0" encoding="utf-8"?>
<resources>
    <string name="app_name">TUMamba</string>
    <string name="loading">Loading…</string>
    <string name="tongue_found">Tongue found</string>
    <string name="no_tongue">No tongue</string>
    <string name="no_foreground">Background only</string>
    <string name="class_score">%1$s: %2$.1f%%</string>
    <string name="latency">%1$.1f ms · %2$s</string>
    <string name="failed_backends">Skipped %1$s</string>
    <string name="error">Error: %1$s</string>
    <string name="no_permission">The live view needs the camera. You can still pick a photo.</string>
    <string name="no_camera">No camera is available. You can still pick a photo.</string>
    <string name="allow_camera">Allow the camera</string>
    <string name="switch_camera">Switch camera</string>
    <string name="live_view">Live view</string>
    <string name="pick_photo">Pick photo</string>
    <string name="save_cut_out">Save cut-out</string>
    <string name="saved">Saved</string>
    <string name="not_saved">The cut-out could not be saved. Try another folder.</string>
    <string name="unreadable_photo">This photo cannot be read. Pick another.</string>
    <string name="benchmark">Benchmark</string>
    <string name="benchmark_intro">Checks and times each model on the GPU and the CPU. Leaving this screen stops the run.</string>
    <string name="running">Running…</string>
    <string name="run">Run</string>
    <string name="share">Share JSON</string>
    <string name="benchmark_row">%1$s on %2$s: %3$.2f ms (p90 %4$.2f ms)</string>
</resources>
