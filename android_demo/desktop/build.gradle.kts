// Type-checks the Android modules against the framework's classes, and runs the ONNX backend on the desktop JVM.
plugins {
    alias(libs.plugins.kotlin.jvm)
}

sourceSets.main {
    kotlin.srcDirs(listOf("segmenter", "litert", "onnx", "app").map { "../$it/src/main/kotlin" }, "src/stubs")
    // android_demo/check generates R.java here.
    java.srcDir("build/aapt2")
}

dependencies {
    implementation(project(":core"))
    implementation(libs.onnxruntime.jvm)
    compileOnly(libs.android.framework)
    compileOnly(libs.coroutines.core)
    testImplementation(testFixtures(project(":core")))
}

tasks.test {
    useJUnitPlatform()
    environment("ORT_DISABLE_TELEMETRY", "1")
    jvmArgs("--enable-native-access=ALL-UNNAMED")
}

allprojects {
    tasks.withType<Test>().configureEach {
        testLogging {
            events("passed", "skipped", "failed", "standardOut")
            exceptionFormat = org.gradle.api.tasks.testing.logging.TestExceptionFormat.FULL
        }
    }
}
