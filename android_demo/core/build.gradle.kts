plugins {
    alias(libs.plugins.kotlin.jvm)
    `java-test-fixtures`
}

java {
    sourceCompatibility = JavaVersion.VERSION_17
    targetCompatibility = JavaVersion.VERSION_17
}

kotlin {
    compilerOptions {
        jvmTarget = org.jetbrains.kotlin.gradle.dsl.JvmTarget.JVM_17
        // On a newer JDK, calls would bind to members such as List.removeLast, which Android 14 and older lack.
        freeCompilerArgs.add("-Xjdk-release=17")
    }
}

dependencies {
    // Android's built-in org.json. The json.org artifact has overloads that Android lacks.
    compileOnly(libs.android.json)
    testFixturesApi(libs.android.json)
    testFixturesApi(kotlin("test-junit5"))
}

tasks.test {
    useJUnitPlatform()
}

tasks.register<JavaExec>("benchmarkFrames") {
    classpath = sourceSets.test.get().runtimeClasspath
    mainClass = "tumamba.core.FrameBenchmarkKt"
    jvmArgs("-Dstdout.encoding=UTF-8")
}
