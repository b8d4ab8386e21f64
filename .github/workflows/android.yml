name: Android

on:
  push:
    branches: [main]
  pull_request:
    paths: ["android_demo/**", "runtimes/**", ".github/workflows/android.yml"]
  workflow_dispatch:

permissions:
  contents: read

env:
  ORT_DISABLE_TELEMETRY: "1"

jobs:
  apk:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - uses: actions/setup-java@v6
        with:
          distribution: temurin
          java-version: "25"
          cache: gradle
      - name: Export the bundled model into the app
        run: |
          pip install ".[litert]"
          tumamba export --to onnx,litert --precision fp32,fp16 --out "$RUNNER_TEMP/bundle"
          python android_demo/add_model.py "$RUNNER_TEMP/bundle"
      - name: Test core against the Python pipeline, and build the APK
        working-directory: android_demo
        run: |
          export TUMAMBA_VECTORS="$RUNNER_TEMP/vectors"
          python -m tools.write_vectors "$TUMAMBA_VECTORS"
          ./gradlew :core:test assembleRelease
      - name: Check the APK for 16 KB pages, network permissions and telemetry
        run: |
          apk=android_demo/app/build/outputs/apk/release/app-release.apk
          tools=$(find "$ANDROID_HOME/build-tools" -mindepth 1 -maxdepth 1 | sort -V | tail -n 1)
          "$tools/zipalign" -c -P 16 4 "$apk"
          unzip -q "$apk" "lib/*" -d "$RUNNER_TEMP/apk"
          readelf -lW "$RUNNER_TEMP"/apk/lib/*/*.so > "$RUNNER_TEMP/segments"
          "$tools/aapt2" dump permissions "$apk" > "$RUNNER_TEMP/permissions"
          if grep -E '^ *LOAD .* 0x[12]000$' "$RUNNER_TEMP/segments"; then exit 1; fi
          if grep -E 'INTERNET|NETWORK' "$RUNNER_TEMP/permissions"; then exit 1; fi
          "$tools/aapt2" dump xmltree --file AndroidManifest.xml "$apk" > "$RUNNER_TEMP/manifest"
          if grep TelemetryInitializer "$RUNNER_TEMP/manifest"; then exit 1; fi
      - uses: actions/upload-artifact@v7
        with:
          name: tumamba-demo
          path: android_demo/app/build/outputs/apk/release/app-release.apk
