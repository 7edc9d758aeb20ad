; A program around one kernel, without a C library. guest.py fills in the names in capitals, and is its other end.

@arena = global [$ARENA_BYTES x i8] zeroinitializer, align 64
@message = global [2 x i64] zeroinitializer
@system_call = constant [$CODE_BYTES x i8] c"$CODE", section ".text.system_call", align 16

declare void @"$KERNEL"($PARAMETERS)

define void @_start() "stackrealign" {
  %arena = ptrtoint ptr @arena to i64
  call void @send(i64 0, i64 %arena)
  br label %serve
serve:
  call void @transfer(i64 $READ, i64 0, ptr @message, i64 16)
  %bytes = load i64, ptr @message
  %tasks = load i64, ptr getelementptr (i64, ptr @message, i64 1)
  call void @transfer(i64 $READ, i64 0, ptr @arena, i64 %bytes)
  br label %run
run:
  %task = phi i64 [0, %serve], [%next, %run]
  %line = getelementptr [$WORDS x i64], ptr @arena, i64 %task
  $LOADS
  call void @"$KERNEL"($ARGUMENTS)
  %next = add i64 %task, 1
  %more = icmp ult i64 %next, %tasks
  br i1 %more, label %run, label %reply
reply:
  call void @send(i64 0, i64 0)
  call void @transfer(i64 $WRITE, i64 1, ptr @arena, i64 %bytes)
  br label %serve
}

; Reads or writes all the bytes, or ends the program.
define void @transfer(i64 %call, i64 %file, ptr %start, i64 %bytes) {
entry:
  br label %again
again:
  %done = phi i64 [0, %entry], [%sum, %moved]
  %at = getelementptr i8, ptr %start, i64 %done
  %left = sub i64 %bytes, %done
  %count = call i64 @system_call(i64 %file, ptr %at, i64 %left, i64 %call)
  %failed = icmp sle i64 %count, 0
  br i1 %failed, label %leave, label %moved
moved:
  %sum = add i64 %done, %count
  %more = icmp ult i64 %sum, %bytes
  br i1 %more, label %again, label %end
leave:
  call i64 @system_call(i64 0, ptr null, i64 0, i64 $EXIT)
  unreachable
end:
  ret void
}

define void @send(i64 %asks, i64 %word) {
  store i64 %asks, ptr @message
  store i64 %word, ptr getelementptr (i64, ptr @message, i64 1)
  call void @transfer(i64 $WRITE, i64 1, ptr @message, i64 16)
  ret void
}

; The host works it out.
define double @log(double %x) {
  %bits = bitcast double %x to i64
  call void @send(i64 1, i64 %bits)
  call void @transfer(i64 $READ, i64 0, ptr @message, i64 8)
  %result = load double, ptr @message
  ret double %result
}

define ptr @memcpy(ptr %target, ptr %source, i64 %bytes) {
  call void @fill(ptr %target, ptr %source, i64 1, i64 %bytes)
  ret ptr %target
}

define ptr @memset(ptr %target, i8 %value, i64 %bytes) {
  %source = alloca i8
  store i8 %value, ptr %source
  call void @fill(ptr %target, ptr %source, i64 0, i64 %bytes)
  ret ptr %target
}

define void @fill(ptr %target, ptr %source, i64 %stride, i64 %bytes) {
entry:
  br label %test
test:
  %at = phi i64 [0, %entry], [%next, %move]
  %more = icmp ult i64 %at, %bytes
  br i1 %more, label %move, label %end
move:
  %offset = mul i64 %at, %stride
  %from = getelementptr i8, ptr %source, i64 %offset
  %to = getelementptr i8, ptr %target, i64 %at
  %byte = load i8, ptr %from
  store i8 %byte, ptr %to
  %next = add i64 %at, 1
  br label %test
end:
  ret void
}
