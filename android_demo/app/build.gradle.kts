plugins {
    alias(libs.plugins.android.application)
}

android {
    namespace = "tumamba.demo"
    compileSdk = libs.versions.sdk.get().toInt()

    defaultConfig {
        applicationId = "tumamba.demo"
        minSdk = 28
        targetSdk = libs.versions.sdk.get().toInt()
        versionCode = 1
        versionName = "1.0"
        ndk {
            abiFilters += listOf("arm64-v8a", "x86_64")
        }
    }
    buildTypes {
        release {
            // Enables installRelease. Debuggable builds run Kotlin too slowly to time.
            signingConfig = signingConfigs.getByName("debug")
        }
    }
    packaging {
        // LiteRT's samples extract native libraries, from where LiteRT loads its GPU accelerator.
        jniLibs.useLegacyPackaging = true
    }
    lint {
        // A transitive dependency on an old Fragment, which this app does not use, would fail release builds.
        disable += "InvalidFragmentVersionForActivityResult"
    }
    compileOptions {
        sourceCompatibility = JavaVersion.VERSION_17
        targetCompatibility = JavaVersion.VERSION_17
    }
}

val modelExtensions = file("src/main/assets/tumamba").listFiles().orEmpty().map { it.extension }

dependencies {
    implementation(project(":segmenter"))
    // A runtime is included only if add_model.py copied a file for it.
    if ("tflite" in modelExtensions) implementation(project(":litert"))
    if ("onnx" in modelExtensions) implementation(project(":onnx"))
    implementation(libs.androidx.activity)
    implementation(libs.androidx.core)
    implementation(libs.camera.camera2)
    implementation(libs.camera.lifecycle)
    implementation(libs.camera.view)
    implementation(libs.coroutines.android)
    implementation(libs.lifecycle.runtime)
    implementation(libs.lifecycle.viewmodel)
}
